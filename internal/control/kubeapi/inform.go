package kubeapi

import (
	"context"
	"errors"
	"iter"
	"math"
	"reflect"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

// An Object is a pointer to one of the API's types.
type Object interface {
	runtime.Object
	metav1.Object
}

// A Change is news of one kind of object, by "name" or "namespace/name".
type Change[T any] struct {
	// Full says that Put is every object there is.
	Full    bool
	Put     map[string]T
	Deleted []string
}

// Differences yields what a change means for the objects that are held: each new or changed one, and
// nil for each that is gone. The caller may update held as it goes.
func Differences[K ~string, T any](held map[K]*T, c Change[*T]) iter.Seq2[K, *T] {
	return func(yield func(K, *T) bool) {
		gone := slices.Clone(c.Deleted)
		if c.Full {
			for name := range held {
				if _, listed := c.Put[string(name)]; !listed {
					gone = append(gone, string(name))
				}
			}
		}
		for _, name := range gone {
			if held[K(name)] != nil && !yield(K(name), nil) {
				return
			}
		}
		for name, object := range c.Put {
			if !reflect.DeepEqual(held[K(name)], object) && !yield(K(name), object) {
				return
			}
		}
	}
}

// An Informer follows one kind of object, and keeps none: each is cut down as it arrives, even
// during a listing, and handed on.
type Informer[O Object, T any] struct {
	Group    rest.Interface
	Resource string
	// Labels and Fields select among the objects.
	Labels, Fields string
	// Paged has a server that cannot stream a listing send it in pages, so that few whole objects are held at once. It
	// costs the server more, since older ones cannot answer that from their cache.
	Paged bool
	// Example is an empty object.
	Example O
	Trim    func(O) T
	Apply   func(Change[T])
	// Report hears why the news is stale, and nil once it is not.
	Report func(error)
}

// Run works until the context ends. A watch that has expired is followed by another full listing.
func (i Informer[O, T]) Run(ctx context.Context, c *Client) {
	request := func(options metav1.ListOptions) *rest.Request {
		options.LabelSelector, options.FieldSelector = i.Labels, i.Fields
		return i.Group.Get().Resource(i.Resource).VersionedParams(&options, metav1.ParameterCodec)
	}
	source := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (list runtime.Object, err error) {
			if i.Paged {
				list, err = sink[O, T](i).readPages(ctx, request)
			} else {
				list, err = request(options).Do(ctx).Get()
			}
			if err != nil && ctx.Err() == nil {
				i.Report(c.Explain(err))
			}
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.Watch = true
			w, err := startWatch(ctx, request(options))
			// A server that cannot stream a listing says so, and is then asked for a plain one.
			if listing := options.SendInitialEvents != nil; ctx.Err() == nil && (!listing || err != nil && !isAnswer(err)) {
				i.Report(c.Explain(err))
			}
			return w, err
		},
	}
	// The default pause grows to a minute, for which a node would ignore a server that is back.
	pause := &wait.Backoff{Duration: 200 * time.Millisecond, Cap: 3 * time.Second, Factor: 2, Jitter: 1, Steps: math.MaxInt32}
	cache.NewReflectorWithOptions(source, i.Example, sink[O, T](i), cache.ReflectorOptions{Name: i.Resource, Backoff: pause}).RunWithContext(ctx)
}

var errNoAnswer = errors.New("the connection timed out, or was closed without an answer")

// startWatch makes one attempt. After a timeout or a reset, client-go would try ten times more, and then return
// a watch that has ended and no error.
func startWatch(ctx context.Context, request *rest.Request) (watch.Interface, error) {
	w, err := request.MaxRetries(0).Watch(ctx)
	if err == nil && reflect.TypeOf(w) == reflect.TypeOf(watch.NewEmptyWatch()) {
		return nil, errNoAnswer
	}
	return w, err
}

func isAnswer(err error) bool { return errors.As(err, new(*apierrors.StatusError)) }

// trimmed is an object while a listing is collected, which needs its name.
type trimmed[T any] struct {
	name  cache.ObjectName
	value T
}

func (t *trimmed[T]) GetObjectMeta() metav1.Object {
	return &metav1.ObjectMeta{Name: t.name.Name, Namespace: t.name.Namespace}
}

func (t *trimmed[T]) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (t *trimmed[T]) DeepCopyObject() runtime.Object   { return new(*t) }

// sink is what client-go fills.
type sink[O Object, T any] Informer[O, T]

func (s sink[O, T]) trim(object any) *trimmed[T] {
	if t, done := object.(*trimmed[T]); done {
		return t
	}
	o := object.(O)
	return &trimmed[T]{cache.MetaObjectToName(o), s.Trim(o)}
}

const pageSize = 250

// readPages returns the present objects, trimmed. It names no resource version, since a server that is asked for one
// may ignore the limit.
func (s sink[O, T]) readPages(ctx context.Context, request func(metav1.ListOptions) *rest.Request) (runtime.Object, error) {
	all := new(metav1.List)
	for options := (metav1.ListOptions{Limit: pageSize}); ; {
		page, err := request(options).Do(ctx).Get()
		if err != nil {
			return nil, err
		}
		about, err := meta.ListAccessor(page)
		if err != nil {
			return nil, err
		}
		all.ResourceVersion, options.Continue = about.GetResourceVersion(), about.GetContinue()
		err = meta.EachListItem(page, func(object runtime.Object) error {
			all.Items = append(all.Items, runtime.RawExtension{Object: s.trim(object)})
			return nil
		})
		if err != nil || options.Continue == "" {
			return all, err
		}
	}
}

func (s sink[O, T]) change(full bool, objects ...any) error {
	c := Change[T]{Full: full, Put: make(map[string]T, len(objects))}
	for _, object := range objects {
		t := s.trim(object)
		c.Put[t.name.String()] = t.value
	}
	s.Apply(c)
	return nil
}

func (s sink[O, T]) Transformer() cache.TransformFunc {
	return func(object any) (any, error) { return s.trim(object), nil }
}

func (s sink[O, T]) Add(object any) error    { return s.change(false, object) }
func (s sink[O, T]) Update(object any) error { return s.change(false, object) }
func (s sink[O, T]) Resync() error           { return nil }

func (s sink[O, T]) Replace(objects []any, _ string) error {
	defer s.Report(nil)
	return s.change(true, objects...)
}

func (s sink[O, T]) Delete(object any) error {
	s.Apply(Change[T]{Deleted: []string{cache.MetaObjectToName(object.(O)).String()}})
	return nil
}
