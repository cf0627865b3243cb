package main

import (
	"context"
	"fmt"
	"time"
)

func Example() {
	ctx, stop := context.WithTimeout(context.Background(), 2*time.Second)
	defer stop()
	fmt.Println(run(ctx, "mem://shop"))
	// Output:
	// charging acme 1250
	// <nil>
}
