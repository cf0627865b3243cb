package s3blob_test

import (
	"context"
	"log"

	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/middleware"
	"github.com/ferry/ferry/middleware/s3blob"
)

func Example() {
	ctx := context.Background()
	account, err := config.LoadDefaultConfig(ctx)
	if err != nil {
		log.Fatal(err)
	}
	store, err := s3blob.New(s3.NewFromConfig(account), "shop-messages", "claims/")
	if err != nil {
		log.Fatal(err)
	}
	claimCheck := middleware.ClaimCheck(middleware.ClaimCheckConfig{Store: store})
	bus, err := broker.Open(ctx, "sqs://eu-west-1", broker.Config{Source: "scanner", Middleware: []broker.Middleware{claimCheck}})
	if err != nil {
		log.Fatal(err)
	}
	defer bus.Close()
}
