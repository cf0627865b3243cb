package outbox

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"reflect"
	"sync"

	"github.com/ferry/ferry/outbox/internal/core"
)

// poolPerListener is how many connections a pool needs for each that it spares for good.
const poolPerListener = 4

// listening counts each pool's listeners, since several outboxes may share one.
var listening = struct {
	sync.Mutex
	on map[*sql.DB]int
}{on: map[*sql.DB]int{}}

func reserveListener(db *sql.DB) (release func(), err error) {
	listening.Lock()
	defer listening.Unlock()
	if most, need := db.Stats().MaxOpenConnections, (listening.on[db]+1)*poolPerListener; most > 0 && most < need {
		return nil, fmt.Errorf("%w: a pool of %d connections cannot spare one to listen: allow it %d", errors.ErrUnsupported, most, need)
	}
	listening.on[db]++
	return func() {
		listening.Lock()
		defer listening.Unlock()
		if listening.on[db]--; listening.on[db] == 0 {
			delete(listening.on, db)
		}
	}, nil
}

// dialer listens on a connection of pgx's database/sql driver. It reaches that
// by reflection, because database/sql has no notifications and importing pgx
// would link it into programs that use another database.
func dialer(db *sql.DB) core.Dialer {
	return func(ctx context.Context, use func(core.Listener) error) error {
		release, err := reserveListener(db)
		if err != nil {
			return err
		}
		defer release()
		conn, err := db.Conn(ctx)
		if err != nil {
			return err
		}
		defer conn.Close()
		return conn.Raw(func(raw any) error {
			l, ok := listenerOf(raw)
			if !ok {
				return fmt.Errorf("%w: listening needs pgx's driver, not %T", errors.ErrUnsupported, raw)
			}
			return errors.Join(use(l), driver.ErrBadConn) // which keeps a listening connection out of the pool
		})
	}
}

type listener struct {
	execer driver.ExecerContext
	// wait is (*pgx.Conn).WaitForNotification.
	wait reflect.Value
}

func listenerOf(raw any) (l listener, ok bool) {
	t := reflect.TypeOf(raw)
	if t.Kind() != reflect.Pointer || t.Elem().PkgPath() != "github.com/jackc/pgx/v5/stdlib" {
		return l, false
	}
	l.execer, ok = raw.(driver.ExecerContext)
	l.wait = reflect.ValueOf(raw).MethodByName("Conn").Call(nil)[0].MethodByName("WaitForNotification")
	return l, ok
}

func (l listener) Exec(ctx context.Context, statement string) error {
	_, err := l.execer.ExecContext(ctx, statement, nil)
	return err
}

func (l listener) Wait(ctx context.Context) (string, error) {
	results := l.wait.Call([]reflect.Value{reflect.ValueOf(ctx)})
	if err, _ := results[1].Interface().(error); err != nil || results[0].IsNil() {
		return "", err // there is no notification if the user's OnNotification took it
	}
	return results[0].Elem().FieldByName("Payload").String(), nil
}
