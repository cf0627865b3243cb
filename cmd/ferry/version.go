package main

import (
	"cmp"
	"context"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

type version struct {
	versioned
	Ferry    string `json:"ferry"`
	Revision string `json:"revision,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func buildVersion() version {
	v := version{v1, "(devel)", "", runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
	if info, ok := debug.ReadBuildInfo(); ok {
		v.Ferry = cmp.Or(info.Main.Version, v.Ferry)
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				v.Revision = setting.Value
			}
		}
	}
	return v
}

func (v version) String() string { return v.Ferry + " " + v.Go + " " + v.Platform }

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print the version", Args: names(0, 0),
		RunE: a.does(func(context.Context, []string) error {
			v := buildVersion()
			return a.report(v, "ferry version %s", v)
		}),
	}
}
