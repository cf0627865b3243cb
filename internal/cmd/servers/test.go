package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/ferry/ferry/internal/servers"
)

// test runs go test against the fleet. goFlags follow the defaults, and so override them.
func test(ctx context.Context, f *fleet, packages, goFlags []string) error {
	// Downloads overlap with compiling, but servers start afterwards: they would compete for the cores.
	var obtaining sync.WaitGroup
	obtainCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	obtaining.Go(func() { f.obtain(obtainCtx) })
	err := compile(ctx, packages, !slices.Contains(goFlags, "-race=false"))
	if err != nil {
		cancel()
	}
	obtaining.Wait()
	if err == nil {
		defer f.stop()
		f.start(ctx)
	}
	switch problems := f.problems(); {
	case ctx.Err() != nil:
		return errors.New("interrupted")
	case err != nil:
		return err
	case problems != nil && servers.Required():
		return fmt.Errorf("CI=true needs every server: %w", problems)
	case problems != nil:
		progress("going on with stand-ins and skips: %v", problems)
	}

	// make vet covers what -vet=off leaves out.
	cmd := goCommand(ctx, slices.Concat([]string{"test", "-json", "-race", "-count=1", "-vet=off", "-timeout=15m"}, packages, goFlags))
	cmd.Env = slices.Concat(cmd.Env, f.env(), []string{"AWS_EC2_METADATA_DISABLED=true"})
	results := newReport(os.Stdout, slices.Contains(goFlags, "-v"))
	events, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	readErr := results.read(events)
	err = errors.Join(cmd.Wait(), readErr)
	results.summarize(f)
	if err != nil {
		return fmt.Errorf("go test: %w", err)
	}
	return nil
}

// compile fills the build cache. Unlike go test -c it links nothing, which would be done twice.
func compile(ctx context.Context, packages []string, race bool) error {
	progress("compiling the tests")
	list := []string{"list", fmt.Sprintf("-race=%t", race), "-export", "-deps", "-test", "-f", `{{""}}`}
	if err := goCommand(ctx, append(list, packages...)).Run(); err != nil {
		return fmt.Errorf("compiling the tests: %w", err)
	}
	return nil
}

func goCommand(ctx context.Context, args []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=1") // for the race detector
	cmd.Stderr = os.Stderr
	// go passes no signal on to the test binaries, so the whole group gets it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) }
	cmd.WaitDelay = 10 * time.Second
	return cmd
}
