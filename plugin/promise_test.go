package plugin

import (
	"slices"
	"testing"

	"twill/internal/lab/promise"
	"twill/internal/node/localapi"
)

// What the daemon tells the plugin is promised too, since the two may be a release apart.
func TestFieldsStay(t *testing.T) {
	promise.OnlyGrows(t, "cni.txt", slices.Concat(promise.Fields[config]("config"), promise.Fields[localapi.Network]("network"), promise.Fields[localapi.Error]("refusal")))
}
