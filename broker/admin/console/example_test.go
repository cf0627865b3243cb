package console_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/admin/console"
)

func ExampleNew() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	bus, err := broker.Open(ctx, "mem://shop", broker.Config{Source: "shop"})
	if err != nil {
		fmt.Println(err)
		return
	}
	defer bus.Close()

	mux := http.NewServeMux()
	mount := func() error {
		page, err := console.New(bus, console.Config{Token: os.Getenv("CONSOLE_TOKEN")})
		if err != nil {
			return err
		}
		mux.Handle("/ferry/", http.StripPrefix("/ferry", page))
		go page.Run(ctx) // keeps the last hour's lag
		return nil
	}
	if err := mount(); err != nil {
		fmt.Println(err)
		return
	}

	w := httptest.NewRecorder()
	mux.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "http://elsewhere.example/ferry/", nil))
	fmt.Println(http.StatusText(w.Code))
	// Output: Misdirected Request
}
