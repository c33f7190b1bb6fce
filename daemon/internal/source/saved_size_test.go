package source

import (
	"net/netip"
	"testing"

	"twill/internal/node/layout"
	"twill/svc"
)

func TestASavedServiceLoadsWhateverItsSize(t *testing.T) {
	big := &svc.Service{Name: "big", Namespace: "shop", Ports: []svc.Port{{Port: 80}}}
	for addr := netip.MustParseAddr("10.244.0.1"); len(big.Endpoints) <= svc.MaxEndpoints; addr = addr.Next() {
		big.Endpoints = append(big.Endpoints, svc.Endpoint{Addr: addr})
	}
	paths := layout.Paths{StateDir: t.TempDir()}
	if err := savedFormat.Save(paths.SavedServices(), savedServices{[]*svc.Service{big, {Name: "portless"}}}); err != nil {
		t.Fatal(err)
	}
	if loaded, err := LoadSaved(paths); err != nil || len(loaded) != 1 || loaded[big.ID()] == nil {
		t.Errorf("loaded %d services, %v; want only the large one", len(loaded), err)
	}
}
