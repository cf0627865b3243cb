package layout_test

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

const (
	root   = "../.."
	module = "github.com/ferry/ferry"
)

// clients maps each driver's directory to the import path of its native client.
var clients = map[string]string{
	"kafka":  "github.com/twmb/franz-go",
	"rabbit": "github.com/rabbitmq",
	"nats":   "github.com/nats-io",
	"sqs":    "github.com/aws",
	"pulsar": "github.com/apache/pulsar-client-go",
	"redis":  "github.com/redis",
}

func TestDriverLinksNoOtherBroker(t *testing.T) {
	for driver, client := range clients {
		t.Run(driver, func(t *testing.T) {
			t.Parallel()
			forbidden := []string{module + "/testkit", module + "/internal/servers", "github.com/nats-io/nats-server"}
			for other, otherClient := range clients {
				if other != driver {
					forbidden = append(forbidden, module+"/"+other, otherClient)
				}
			}
			linksClient := false
			for _, pkg := range linked(t, driver) {
				linksClient = linksClient || within(pkg, client)
				for _, tree := range forbidden {
					if within(pkg, tree) {
						t.Errorf("importing %s links %s", driver, pkg)
					}
				}
			}
			if !linksClient {
				t.Errorf("%s does not link %s, so this test has the wrong client for it", driver, client)
			}
		})
	}
}

func TestCoreLinksOnlyTheStandardLibrary(t *testing.T) {
	for _, dir := range []string{"broker", "broker/driver", "broker/memory", "middleware"} {
		t.Run(dir, func(t *testing.T) {
			t.Parallel()
			for _, pkg := range linked(t, dir) {
				if !within(pkg, module) {
					t.Errorf("importing %s links %s", dir, pkg)
				}
			}
		})
	}
}

// linked lists the package in dir and all it depends on, less the standard library.
func linked(t *testing.T, dir string) []string {
	t.Helper()
	sources, err := fs.Glob(os.DirFS(filepath.Join(root, dir)), "*.go")
	if err != nil {
		t.Fatal(err)
	}
	if len(sources) == 0 {
		t.Skipf("there is no package in %s", dir)
	}
	list := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{if not .Standard}}{{.ImportPath}}{{end}}", "./"+dir)
	list.Dir = root
	out, err := list.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		t.Fatalf("go list: %s", exit.Stderr)
	}
	if err != nil {
		t.Fatal(err)
	}
	return strings.Fields(string(out))
}

func within(pkg, tree string) bool { return strings.HasPrefix(pkg+"/", tree+"/") }
