package kubeapi

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	eventQueue      = 256
	eventsPerSecond = 5
)

// Warn queues an Event on an object, or drops it if too many wait. Its name comes from its text, so
// a fault that every node finds is one Event.
func (c *Client) Warn(about corev1.ObjectReference, reason, message string) {
	now, sum := metav1.Now(), sha256.Sum256([]byte(string(about.UID)+message))
	event := &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: fmt.Sprintf("twill.%x", sum[:12]), Namespace: about.Namespace},
		InvolvedObject: about, Type: corev1.EventTypeWarning, Reason: reason, Message: message,
		Source: corev1.EventSource{Component: "twill"}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}
	if event.Namespace == "" {
		event.Namespace = metav1.NamespaceDefault
	}
	select {
	case c.events <- event:
	default:
	}
}

// SendEvents works until the context ends.
func (c *Client) SendEvents(ctx context.Context) {
	for pace := rate.NewLimiter(rate.Every(time.Second/eventsPerSecond), eventQueue/8); pace.Wait(ctx) == nil; {
		select {
		case <-ctx.Done():
		case event := <-c.events:
			// As a rule a failure means that another node has sent it. The log has it in any case.
			_ = c.Do(ctx, c.Core.Post().Namespace(event.Namespace).Resource("events").Body(event), nil)
		}
	}
}
