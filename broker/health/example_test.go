package health_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/broker/health"
	_ "github.com/ferry/ferry/broker/memory"
)

func Example() {
	bus, err := broker.Open(context.Background(), "mem://probes", broker.Config{Source: "shop"})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
	mux := http.NewServeMux()
	mux.Handle("GET /livez", health.Live(bus, health.Config{}))
	mux.Handle("GET /readyz", health.Ready(bus, health.Config{
		Checks: map[string]func(context.Context) error{"database": func(context.Context) error { return errors.New("it is down") }},
	}))

	for _, path := range []string{"/livez", "/readyz"} {
		w := httptest.NewRecorder()
		mux.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
		fmt.Println(path, w.Code)
	}
	// Output:
	// /livez 200
	// /readyz 503
}
