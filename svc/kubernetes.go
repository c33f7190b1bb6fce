package svc

// ProxyNameLabel gives a Kubernetes Service to another proxy, whatever its value.
const ProxyNameLabel = "service.kubernetes.io/service-proxy-name"

// StateOf returns the state that an EndpointSlice's conditions mean. The first two are true if missing.
func StateOf(ready, serving *bool, terminating bool) State {
	switch {
	case ready == nil || *ready:
		return Ready
	case serving != nil && !*serving:
		return Unready
	case terminating:
		return Terminating
	}
	return Draining
}
