package pods

import (
	"fmt"
	"maps"
	"path"
	"slices"
)

// Find returns the one running pod that a word names: by its name, with or without a namespace,
// its container's id, or an address.
func Find(records []Record, word string) (Record, error) {
	found := slices.DeleteFunc(slices.Clone(records), func(r Record) bool {
		names := []string{r.Title(), path.Base(r.Title()), r.ContainerID}
		for _, addr := range r.Addrs {
			names = append(names, addr.String())
		}
		return !slices.Contains(names, word)
	})
	switch len(found) {
	case 0:
		return Record{}, fmt.Errorf("this node has no pod %q; `twill pods` lists those that it has", word)
	case 1:
		return found[0], nil
	}
	return Record{}, fmt.Errorf("%d pods are named %q; give the address of one", len(found), word)
}

// Label gives a running pod some labels, and takes others away.
func (b *Book) Label(word string, set map[string]string, remove []string) (Record, error) {
	records, _ := Running(b.paths) // A record that cannot be read cannot be meant.
	r, err := Find(records, word)
	if err != nil {
		return r, err
	}
	if r.Labels == nil {
		r.Labels = map[string]string{}
	}
	maps.Copy(r.Labels, set)
	for _, key := range remove {
		delete(r.Labels, key)
	}
	return r, recordFormat.Save(recordPath(b.paths, r.Veth()), r)
}
