package pulsar_test

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	native "github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/crypto"

	"github.com/ferry/ferry/broker/driver"
)

// These tests pin what the client does with messages that it cannot decode,
// before any hook of ours runs. When one fails after an upgrade, the list in
// docs/pulsar.md needs to change.

// foreignTopic is a topic with one member, and plain producers.
type foreignTopic struct {
	name   string
	lane   driver.Lane
	logs   journal
	client native.Client
}

func newForeignTopic(t *testing.T) *foreignTopic {
	f := &foreignTopic{name: unique(), client: nativeClient(t, shared(t))}
	cfg := bare(shared(t))
	cfg.Logger = f.logs.logger()
	f.lane = join(t, connect(t, cfg), groupSpec(f.name)).lane(t, f.name)
	return f
}

func (f *foreignTopic) send(t *testing.T, options native.ProducerOptions, m native.ProducerMessage) native.MessageID {
	t.Helper()
	options.Topic, m.Key = f.name, "k"
	producer := must(f.client.CreateProducer(options))(t)
	defer producer.Close()
	return must(producer.Send(deadline(t), &m))(t)
}

func (f *foreignTopic) wantNothingDelivered(t *testing.T) {
	t.Helper()
	f.send(t, native.ProducerOptions{}, native.ProducerMessage{Payload: []byte("next")})
	got := fetch(t, f.lane, 1)
	if bodies(got) != "next" {
		t.Fatalf("%q was delivered", bodies(got))
	}
	ack(t, f.lane, got...)
}

func TestBareEmptyMessageIsReportedAsLost(t *testing.T) {
	t.Parallel()
	f := newForeignTopic(t)
	id := f.send(t, native.ProducerOptions{DisableBatching: true}, native.ProducerMessage{Payload: []byte{}})
	f.wantNothingDelivered(t)
	want := fmt.Sprintf(`ERROR msg="pulsar: a message is lost to the group.* position=%d:%d`, id.LedgerID(), id.EntryID())
	if !f.logs.matches(want) || !f.logs.matches("ERROR .* topic=\\S+"+f.name) {
		t.Fatal("no error names the message's topic and position")
	}
}

func TestOtherEmptyMessagesAreDelivered(t *testing.T) {
	t.Parallel()
	f, singly := newForeignTopic(t), native.ProducerOptions{DisableBatching: true}
	f.send(t, singly, native.ProducerMessage{})
	f.send(t, singly, native.ProducerMessage{Payload: []byte{}, Properties: map[string]string{"a": "b"}})
	f.send(t, native.ProducerOptions{}, native.ProducerMessage{Payload: []byte{}})
	for i, d := range fetch(t, f.lane, 3) {
		if len(d.Body) != 0 || (d.Body == nil) != (i == 0) {
			t.Errorf("message %d has the body %#v", i, d.Body)
		}
	}
}

func TestCompressedEmptyBodyArrivesStillCompressed(t *testing.T) {
	t.Parallel()
	f := newForeignTopic(t)
	f.send(t, native.ProducerOptions{DisableBatching: true, CompressionType: native.ZLib}, native.ProducerMessage{Payload: []byte{}})
	if len(fetch(t, f.lane, 1)[0].Body) == 0 {
		t.Fatal("the body is empty")
	}
}

func TestEncryptedMessageIsReportedAndStaysInTheBroker(t *testing.T) {
	t.Parallel()
	f, keyFile := newForeignTopic(t), filepath.Join(t.TempDir(), "public.pem")
	public := must(x509.MarshalPKIXPublicKey(must(rsa.GenerateKey(rand.Reader, 2048))(t).Public()))(t)
	check(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: public}), 0o600))
	encryption := &native.ProducerEncryptionInfo{KeyReader: crypto.NewFileKeyReader(keyFile, ""), Keys: []string{"key"}}
	f.send(t, native.ProducerOptions{Encryption: encryption}, native.ProducerMessage{Payload: []byte("secret")})
	f.wantNothingDelivered(t)
	if !f.logs.matches("WARN .*payload is encrypted") {
		t.Error("no warning tells of the message")
	}
	if n := statsOf(t, shared(t), f.name, "g").MsgBacklog; n != 1 {
		t.Errorf("the backlog is %d, want 1", n)
	}
}
