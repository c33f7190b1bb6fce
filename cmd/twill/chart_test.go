package main

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/spf13/pflag"
)

func TestTheChartsSchemaHasEachSetting(t *testing.T) {
	const path = "../../manifests/chart/values.schema.json"
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	var schema struct {
		Properties struct {
			Settings struct{ Properties map[string]any }
		}
	}
	if err := json.Unmarshal(text, &schema); err != nil {
		t.Fatal(err)
	}
	listed, flags := schema.Properties.Settings.Properties, newDaemonCommand().Flags()
	flags.VisitAll(func(flag *pflag.Flag) {
		if listed[flag.Name] == nil && flag.Name != "config" && flag.Name != "version" {
			t.Errorf("Helm would refuse the setting %s; add it to %s", flag.Name, path)
		}
	})
	for name := range listed {
		if flags.Lookup(name) == nil {
			t.Errorf("%s allows the setting %s, which the daemon would refuse", path, name)
		}
	}
}
