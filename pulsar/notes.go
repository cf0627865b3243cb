package pulsar

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/ferry/ferry/broker/driver"
)

// noteProperty holds the group's note, among its subscription's properties on the first partition.
const noteProperty = "ferry-note"

func (*group) NoteSize() int { return 1024 }

func (g *group) ReadNote(ctx context.Context) (string, error) {
	_, properties, err := g.properties(ctx)
	return properties[noteProperty], err
}

func (g *group) WriteNote(ctx context.Context, text string) error {
	partition, properties, err := g.properties(ctx) // since a write replaces them all
	if err != nil {
		return err
	}
	properties[noteProperty] = text
	body, err := json.Marshal(properties)
	if err != nil {
		return fmt.Errorf("pulsar: %w", err)
	}
	return g.d.admin.call(ctx, http.MethodPut, partition, subscriptionPath(g.main.subscription)+"/properties", string(body), nil)
}

func (g *group) properties(ctx context.Context) (partition string, properties map[string]string, err error) {
	if g.d.admin == nil {
		return "", nil, driver.Errorf(driver.ErrUnsupported, "pulsar: only the admin API can keep a note: add admin=<its URL> to the broker's URL")
	}
	partitions, err := g.d.partitions(ctx, g.main.topic.name)
	if err != nil {
		return "", nil, err
	}
	err = g.d.admin.call(ctx, http.MethodGet, partitions[0], subscriptionPath(g.main.subscription)+"/properties", "", &properties)
	if properties == nil {
		properties = map[string]string{}
	}
	return partitions[0], properties, err
}
