package rabbit

import (
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"
)

var (
	errLogin    = errors.New("the broker refused the login")
	errLoginCut = errors.New("the connection ended during the login")
)

// candidAuth asks the broker to say so when it refuses credentials. Otherwise it
// just hangs up, as a broken network does. The client replaces any capabilities
// that it is given, and calls Response between that and sending them.
type candidAuth struct {
	amqp.Authentication
	properties amqp.Table
}

func (a candidAuth) Response() string {
	if capabilities, ok := a.properties["capabilities"].(amqp.Table); ok {
		capabilities["authentication_failure_close"] = true
	}
	return a.Authentication.Response()
}

// explainLogin believes only the broker's own refusal. The client reports any
// silence as one, which would fail publishes that another try or host would take.
func explainLogin(err error) error {
	e, ok := errors.AsType[*amqp.Error](err)
	switch {
	case e == amqp.ErrCredentials || e == amqp.ErrVhost:
		return errLoginCut
	case ok && (e.Code == amqp.AccessRefused || e.Code == amqp.NotAllowed):
		return fmt.Errorf("%w: %w", errLogin, err)
	}
	return err
}
