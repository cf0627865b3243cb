package interop

import (
	"bytes"
	"context"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ferry/ferry/internal/servers"
)

// patience bounds each wait. It allows for several JVMs starting on two busy cores.
const patience = 4 * time.Minute

// python returns an interpreter that has the packages in testdata/requirements.txt.
func python(t *testing.T) string {
	t.Helper()
	dir, err := servers.Packages(t.Context(), "interop-python", []string{"testdata/requirements.txt"},
		[]string{"python3", "-m", "venv", "env"},
		[]string{"env/bin/python", "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--requirement", "requirements.txt"})
	if err != nil {
		t.Fatal(err)
	}
	return filepath.Join(dir, "env", "bin", "python")
}

// run gives a program its input, waits for it to succeed, and returns its output.
func run(t *testing.T, input string, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &stdout, &stderr
	end, err := servers.Guard(cmd)
	if err != nil {
		t.Fatal(err)
	}
	defer end()
	if err := cmd.Run(); err != nil {
		t.Fatalf("%s: %v\n%s%s", filepath.Base(args[0]), err, &stdout, &stderr)
	}
	return stdout.String()
}
