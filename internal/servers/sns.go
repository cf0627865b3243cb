package servers

import (
	"context"
	"path/filepath"
	"strconv"
)

// SNS is moto, an emulator of SNS, SQS and S3 whose topics deliver only to its
// own queues. It keeps everything in memory, so Kill loses it. Config lines are
// environment variables, as NAME=value.
var SNS = &Kind{
	Name: "sns", Product: "moto", Version: "5.1.22",
	source:    source{name: "moto", conda: true},
	configure: configureSNS,
}

func configureSNS(_ context.Context, s *Server) (program, error) {
	s.URL = awsURL(s)
	// moto tells services apart by the signature's scope, and loads each on first use.
	probe := func(ctx context.Context, service, action string) error {
		scope := "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/" + service + "/aws4_request, SignedHeaders=host, Signature=0"
		return probeHTTP(ctx, "http://"+loopback(s.listenPort), scope, "Action="+action)
	}
	return program{
		args: []string{filepath.Join(s.home, "env", "bin", "moto_server"), "--host", "127.0.0.1", "--port", strconv.Itoa(s.listenPort)},
		env:  append([]string{"AWS_EC2_METADATA_DISABLED=true", "PYTHONNOUSERSITE=1"}, s.opts.Config...),
		ready: func(ctx context.Context) error {
			if err := probe(ctx, "sns", "ListTopics"); err != nil {
				return err
			}
			return probe(ctx, "sqs", "ListQueues")
		},
	}, nil
}
