package ipvs

import "github.com/moby/ipvs"

// Calls counts an engine's requests to the real kernel's IPVS.
type Calls struct {
	api
	Reads, Writes int
}

// CountCalls starts to count.
func (e *Engine) CountCalls() *Calls {
	c := &Calls{api: e.kernel}
	e.kernel = c
	return c
}

func (c *Calls) read() api  { c.Reads++; return c.api }
func (c *Calls) write() api { c.Writes++; return c.api }

func (c *Calls) GetServices() ([]*ipvs.Service, error) { return c.read().GetServices() }
func (c *Calls) GetConfig() (*ipvs.Config, error)      { return c.read().GetConfig() }
func (c *Calls) SetConfig(config *ipvs.Config) error   { return c.write().SetConfig(config) }
func (c *Calls) NewService(s *ipvs.Service) error      { return c.write().NewService(s) }
func (c *Calls) UpdateService(s *ipvs.Service) error   { return c.write().UpdateService(s) }
func (c *Calls) DelService(s *ipvs.Service) error      { return c.write().DelService(s) }

func (c *Calls) GetDestinations(s *ipvs.Service) ([]*ipvs.Destination, error) {
	return c.read().GetDestinations(s)
}

func (c *Calls) NewDestination(s *ipvs.Service, d *ipvs.Destination) error {
	return c.write().NewDestination(s, d)
}

func (c *Calls) UpdateDestination(s *ipvs.Service, d *ipvs.Destination) error {
	return c.write().UpdateDestination(s, d)
}

func (c *Calls) DelDestination(s *ipvs.Service, d *ipvs.Destination) error {
	return c.write().DelDestination(s, d)
}

// misnaming asks the real kernel for a scheduler that it cannot have, in place of one that it has.
type misnaming struct {
	api
	scheduler string
}

// HideScheduler makes the kernel refuse new services with that scheduler.
func (e *Engine) HideScheduler(name string) { e.kernel = misnaming{e.kernel, name} }

func (m misnaming) NewService(s *ipvs.Service) error {
	if s.SchedName == m.scheduler {
		s.SchedName = "absent"
	}
	return m.api.NewService(s)
}
