package main

import (
	"os"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

// A cancel request is a new connection, which only the pod that has its client can serve.
func TestTheKubernetesExampleSendsACancelRequestToItsClientsPod(t *testing.T) {
	services := 0
	for document := range strings.SplitSeq(string(must(os.ReadFile("../kubernetes.yaml"))), "\n---\n") {
		var object struct {
			Kind string
			Spec struct {
				Affinity string `yaml:"sessionAffinity"`
				Config   struct {
					ClientIP struct {
						Timeout int `yaml:"timeoutSeconds"`
					} `yaml:"clientIP"`
				} `yaml:"sessionAffinityConfig"`
			}
		}
		if err := yaml.Unmarshal([]byte(document), &object); err != nil {
			t.Fatal(err)
		}
		if object.Kind != "Service" {
			continue
		}
		services++
		const longestAllowed = 86400
		if object.Spec.Affinity != "ClientIP" || object.Spec.Config.ClientIP.Timeout != longestAllowed {
			t.Errorf("the Service has %+v", object.Spec)
		}
	}
	if services == 0 {
		t.Error("the example has no Service")
	}
}
