package main

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	_ "github.com/ncruces/go-sqlite3/driver"

	"github.com/ferry/ferry/outbox"
)

const databaseUsage = "postgres://..., mysql://... or sqlite:FILE"

type database struct {
	*sql.DB
	dialect outbox.Dialect
}

// openDatabase checks an address, and does no I/O. Only with create may a SQLite file be missing.
func openDatabase(address string, create bool) (d database, err error) {
	scheme, rest, _ := strings.Cut(address, ":")
	u, parseErr := url.Parse(address)
	switch {
	case scheme == "sqlite" && rest != "":
		d.dialect = outbox.SQLite
		d.DB, err = openSQLite(strings.TrimPrefix(rest, "//"), create)
	case parseErr != nil || u.Host == "" && scheme == "mysql": // the parser's error would show the password
		err = errors.New("it is malformed: use " + databaseUsage + ", and percent-encode the password")
	case strings.Contains(u.Path+u.RawQuery+u.Fragment, "@"): // the password's start would be taken for the host
		err = errors.New(`it has a stray "@": percent-encode @ / ? # in the password (%40 %2F %3F %23)`)
	case scheme == "postgres" || scheme == "postgresql":
		d.dialect = outbox.Postgres
		d.DB, err = sql.Open("pgx", address)
	case scheme == "mysql":
		d.dialect = outbox.MySQL
		d.DB, err = openMySQL(u)
	default:
		err = errors.New("use " + databaseUsage)
	}
	if err != nil {
		return d, usagef("the database's address: %w", err)
	}
	d.SetMaxOpenConns(16)
	d.SetMaxIdleConns(16)
	return d, nil
}

func openSQLite(path string, create bool) (*sql.DB, error) {
	if _, err := os.Stat(path); err != nil && !create {
		return nil, err
	}
	return sql.Open("sqlite3", "file:"+(&url.URL{Path: filepath.ToSlash(path)}).EscapedPath()+"?_txlock=immediate&_pragma=busy_timeout(10000)")
}

func openMySQL(u *url.URL) (*sql.DB, error) {
	cfg, err := mysql.ParseDSN("tcp(" + u.Host + ")/" + strings.TrimPrefix(u.EscapedPath(), "/") + "?" + u.RawQuery)
	if err != nil {
		return nil, err
	}
	cfg.User = u.User.Username()
	cfg.Passwd, _ = u.User.Password()
	connector, err := mysql.NewConnector(cfg)
	if err != nil {
		return nil, err
	}
	return sql.OpenDB(connector), nil
}

// withDatabase connects, lends the database to use, and closes it.
func withDatabase(ctx context.Context, address string, create bool, use func(database) error) error {
	d, err := openDatabase(address, create)
	if err != nil {
		return err
	}
	defer d.Close()
	connecting, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if err := d.PingContext(connecting); err != nil {
		return withCode(exitNoConnection, fmt.Errorf("the database does not answer: %w", err))
	}
	return use(d)
}

func databaseAddress(flag string) string { return cmp.Or(flag, os.Getenv("FERRY_DB")) }
