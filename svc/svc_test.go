package svc_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"twill/internal/lab/svctest"
	"twill/svc"
)

func parse(t *testing.T, fields string) svc.Service {
	t.Helper()
	var s svc.Service
	if err := json.Unmarshal([]byte(`{"name":"s","clusterIPs":["10.96.0.1"],"ports":[{"port":80}],`+fields+`}`), &s); err != nil {
		t.Fatal(err)
	}
	return s
}

// The node is "here", in the zone "east", with the pods of 10.244.1.0/24.
func TestChoiceOfEndpoints(t *testing.T) {
	const near, far = `{"address":"10.244.1.2"`, `{"address":"10.244.2.2"`
	for name, tc := range map[string]struct{ fields, want string }{
		"a live copy beats a terminating one": {`"endpoints":[` + near + `,"state":"terminating"},` + near + `,"weight":2}]`, "[{10.244.1.2:80 2}]"},
		"the other family is not used":        {`"endpoints":[{"address":"fd00::1"}]`, "[]"},
		"hints need every ready endpoint":     {`"endpoints":[` + near + `},` + far + `,"forZones":["east"]}]`, "[{10.244.1.2:80 1} {10.244.2.2:80 1}]"},
		"but not the unready ones":            {`"endpoints":[` + near + `,"forZones":["west"]},` + far + `,"forZones":["east"]},{"address":"10.244.3.2","state":"unready"}]`, "[{10.244.2.2:80 1}]"},
		"terminating ones ignore hints":       {`"endpoints":[` + near + `,"state":"terminating","forZones":["west"]},` + far + `,"state":"terminating","forZones":["east"]}]`, "[{10.244.1.2:80 1} {10.244.2.2:80 1}]"},
		"a node's name beats the address":     {`"internalTrafficPolicy":"local","endpoints":[` + near + `,"node":"there"},` + far + `,"node":"here"}]`, "[{10.244.2.2:80 1}]"},
		"Local drops what others could serve": {`"internalTrafficPolicy":"local","endpoints":[` + far + `}]`, "[] drop"},
		"and refuses what none could":         {`"internalTrafficPolicy":"local","endpoints":[` + far + `,"state":"draining"}]`, "[]"},
	} {
		s := parse(t, tc.fields)
		r := s.Routes(svctest.Node())[0]
		if got := fmt.Sprint(r.Targets) + map[bool]string{true: " drop"}[r.Drop]; got != tc.want {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}

func TestSourceRanges(t *testing.T) {
	for ranges, want := range map[string]string{
		`"198.51.100.7/24"`:             "[198.51.100.0/24]",
		`"2001:db8::/32"`:               "[]",
		`"198.51.100.0/24","0.0.0.0/0"`: "[]",
		`"192.0.2.0/24"`:                "[192.0.2.0/24 203.0.113.1/32]",
	} {
		s := parse(t, `"loadBalancerIPs":["203.0.113.1"],"sourceRanges":[`+ranges+`]`)
		if routes := s.Routes(svctest.Node()); fmt.Sprint(routes[1].SourceRanges) != want || routes[0].SourceRanges != nil {
			t.Errorf("with %s: %v, and %v on the cluster IP; want %s", ranges, routes[1].SourceRanges, routes[0].SourceRanges, want)
		}
	}
}

func TestValidateNamesTheField(t *testing.T) {
	for fields, want := range map[string]string{
		`"name":"a/b"`:                          "name:",
		`"namespace":"A"`:                       "namespace:",
		`"clusterIPs":["10.0.0.1","10.0.0.2"]`:  "clusterIPs[1]:",
		`"externalIPs":["127.0.0.1"]`:           "externalIPs[0]:",
		`"loadBalancerIPs":["::ffff:10.0.0.1"]`: "loadBalancerIPs[0]: write",
		`"ports":[]`:                            "ports: missing",
		`"ports":[{"port":1},{"port":1}]`:       "ports[1].port:",
		`"ports":[{"port":1,"nodePort":9},{"port":2,"nodePort":9}]`: "ports[1].nodePort:",
		`"healthCheckNodePort":30000`:                               "healthCheckNodePort:",
		`"affinitySeconds":86401`:                                   "affinitySeconds: 86401 is over the limit",
		`"endpoints":[{}]`:                                          "endpoints[0].address: missing",
		`"endpoints":[{"address":"fe80::1%eth0"}]`:                  "endpoints[0].address:",
	} {
		s := parse(t, fields)
		if err := s.Validate(); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("with %s: %v, want %q", fields, err, want)
		}
	}
}

func TestTableChangesAddUpToTheOldestClaims(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		table, services, applied := svc.NewTable(), map[svc.ID]svc.Service{}, map[svc.Frontend]*svc.Route{}
		t.Repeat(map[string]func(*rapid.T){
			"set": func(t *rapid.T) {
				s := svctest.Service().Draw(t, "service")
				services[s.ID()] = s
				table.Set(s.ID(), s.Created, s.Routes(svctest.Node()))
			},
			"remove": func(t *rapid.T) {
				id := svctest.Service().Draw(t, "service").Name
				delete(services, svc.ID(id))
				table.Remove(svc.ID(id))
			},
			"apply": func(t *rapid.T) {
				gone, come := table.Changes()
				for _, r := range gone {
					if !applied[r.Frontend].Equal(r) {
						t.Fatalf("%+v is gone, but was never in force", r)
					}
					delete(applied, r.Frontend)
				}
				for _, r := range come {
					applied[r.Frontend] = r
				}
				if want := oldestClaims(services); !maps.EqualFunc(applied, want, (*svc.Route).Equal) {
					t.Fatalf("the changes add up to %v, want %v", applied, want)
				}
			},
		})
	})
}

func oldestClaims(services map[svc.ID]svc.Service) map[svc.Frontend]*svc.Route {
	claims := map[svc.Frontend]*svc.Route{}
	byName := slices.SortedFunc(maps.Values(services), func(a, b svc.Service) int { return strings.Compare(a.Name, b.Name) })
	slices.SortStableFunc(byName, func(a, b svc.Service) int { return a.Created.Compare(b.Created) })
	for _, s := range byName {
		for _, r := range s.Routes(svctest.Node()) {
			if claims[r.Frontend] == nil {
				claims[r.Frontend] = r
			}
		}
	}
	return claims
}
