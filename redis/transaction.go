package redis

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// replicaWait stays below go-redis's default read timeout, which a user's client may have.
const replicaWait = 3 * time.Second

// transaction is commands that the server runs all together or not at all. It
// stands in for go-redis's own, which cannot end in WAIT, may be sent twice, and
// does not say whether a failure came before or after sending.
type transaction struct {
	cmds   []goredis.Cmder
	commit commit
}

func newTransaction(ctx context.Context, size int) *transaction {
	tx := &transaction{cmds: make([]goredis.Cmder, 0, size+3)}
	tx.add(ctx, "multi")
	return tx
}

func (tx *transaction) add(ctx context.Context, args ...any) {
	tx.cmds = append(tx.cmds, goredis.NewStatusCmd(ctx, args...))
}

// commit is the word EXEC, which settles a race: either it is written, or the
// transaction is withdrawn and certainly does nothing.
type commit struct{ decided atomic.Bool }

func (c *commit) String() string { return "exec" }

func (c *commit) MarshalBinary() ([]byte, error) {
	if c.decided.Swap(true) {
		return nil, errors.New("the transaction was withdrawn")
	}
	return []byte("exec"), nil
}

func (c *commit) withdraw() bool { return !c.decided.Swap(true) }

type sentOnce struct{ *goredis.SliceCmd }

func (sentOnce) NoRetry() bool { return true }

// exec runs the transaction on the server that has key, and returns a reply for
// each command. An error for which driver.Rejected is true means that none ran.
func (d *Driver) exec(ctx context.Context, tx *transaction, key, doing string, replicas int) ([]any, error) {
	exec := goredis.NewSliceCmd(ctx, &tx.commit)
	wait := goredis.NewIntCmd(ctx, "wait", replicas, replicaWait.Milliseconds())
	cmds := append(tx.cmds, sentOnce{exec})
	if replicas > 0 {
		cmds = append(cmds, wait)
	}
	cluster, _ := d.client.(*goredis.ClusterClient)
	_, err := await(ctx, &d.link, func(ctx context.Context) (_ any, err error) {
		node := d.client
		if cluster != nil {
			if node, err = cluster.MasterForKey(ctx, key); err != nil {
				return nil, err
			}
		}
		pipe := node.Pipeline()
		if err := pipe.BatchProcess(ctx, cmds...); err != nil {
			return nil, err
		}
		if _, err = pipe.Exec(ctx); refusal(err) != "" && cmds[0].Err() == nil && (exec.Err() == nil || refusal(exec.Err()) != "") {
			err = nil // The server took MULTI and answered EXEC, so the replies tell the outcome.
		}
		return nil, err
	})

	if err != nil && tx.commit.withdraw() {
		return nil, d.notRun(ctx, doing, err)
	}
	if err != nil { // Without MULTI, too, the commands may have run.
		return nil, fmt.Errorf("redis: %s: no confirmation: %w", doing, err)
	}
	if exec.Err() != nil {
		for _, cmd := range cmds { // The first refusal is the cause, and EXECABORT the effect.
			if cmd.Err() != nil {
				return nil, d.notRun(ctx, doing, cmd.Err())
			}
		}
	}
	switch {
	case len(exec.Val()) != len(tx.cmds)-1:
		return nil, errReply
	case wait.Err() != nil:
		return nil, fmt.Errorf("redis: %s: wait for replicas: %w", doing, wait.Err())
	case wait.Val() < int64(replicas):
		return nil, fmt.Errorf("redis: %s: only %d of %d replicas confirmed within %v: restore them, or lower wait_replicas",
			doing, wait.Val(), replicas, replicaWait)
	}
	return exec.Val(), nil
}

func (d *Driver) notRun(ctx context.Context, doing string, err error) error {
	if cluster, ok := d.client.(*goredis.ClusterClient); ok && transient(err) {
		cluster.ReloadState(ctx)
	}
	return explain(doing, err)
}
