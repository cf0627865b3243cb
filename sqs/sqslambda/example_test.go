package sqslambda_test

import (
	"context"
	"log"

	"github.com/aws/aws-lambda-go/lambda"

	"github.com/ferry/ferry/broker"
	"github.com/ferry/ferry/sqs"
	"github.com/ferry/ferry/sqs/sqslambda"
)

func Example() {
	ctx := context.Background()
	bill := func(ctx context.Context, m *broker.Message) error { return nil }

	d, err := sqs.New(ctx, sqs.Config{})
	if err != nil {
		log.Fatal(err)
	}
	fn, err := sqslambda.New(ctx, d, broker.Config{Source: "billing"}, broker.Subscription{Topic: "orders", Group: "billing"}, bill)
	if err != nil {
		log.Fatal(err)
	}
	lambda.Start(fn.Handle)
}
