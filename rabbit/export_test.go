package rabbit

import "context"

// EndOf finds a stream's end without the many round trips that making a group takes.
func EndOf(ctx context.Context, d *Driver, stream string) (int64, error) {
	var end int64
	if err := d.topology(ctx, func(s *session) { end = s.endOf(stream) }); err != nil {
		return 0, err
	}
	return end, nil
}
