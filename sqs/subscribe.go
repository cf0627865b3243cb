package sqs

import (
	"context"
	"encoding/json"
	"reflect"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sns"

	"github.com/ferry/ferry/broker/driver"
	"github.com/ferry/ferry/sqs/internal/wire"
)

const maxPolicyRules = 150

// filter is the filter policy that a group wants. An empty one passes everything.
type filter struct {
	policy string
	given  bool // by FilterPolicy, rather than made from route patterns
}

// routeFilter passes at least what the patterns match. SNS knows no words, so a
// pattern with wildcards becomes the prefix before the first.
func routeFilter(patterns []string) filter {
	if len(patterns) == 0 || len(patterns) >= maxPolicyRules {
		return filter{}
	}
	// Another producer may give the route in a header that only the engine reads.
	rules := []any{map[string]bool{"exists": false}}
	for _, pattern := range slices.Compact(slices.Sorted(slices.Values(patterns))) {
		switch i := strings.IndexAny(pattern, "*>"); i {
		case 0:
			return filter{}
		case -1:
			rules = append(rules, pattern)
		default:
			rules = append(rules, map[string]string{"prefix": pattern[:i]})
		}
	}
	policy, err := json.Marshal(map[string][]any{wire.RouteAttribute: rules})
	if err != nil || len(policy) > maxPolicySize {
		return filter{}
	}
	return filter{policy: string(policy)}
}

// compare says whether a subscription's policy should be replaced, and whether
// it withholds messages until then. One that an operator wrote is theirs to keep.
func (f filter) compare(current string) (differs, withholds bool) {
	var have, want map[string]any
	_ = json.Unmarshal([]byte(current), &have) // no policy, no rules
	_ = json.Unmarshal([]byte(f.policy), &want)
	if len(have)+len(want) == 0 || reflect.DeepEqual(have, want) {
		return false, false
	}
	if f.given || len(have) == 0 {
		return true, f.given
	}
	haveRules, ours := have[wire.RouteAttribute].([]any)
	if !ours || len(have) > 1 {
		return false, false
	}
	wantRules, _ := want[wire.RouteAttribute].([]any)
	return true, len(wantRules) == 0 || slices.ContainsFunc(wantRules, func(rule any) bool {
		return !slices.ContainsFunc(haveRules, func(other any) bool { return covers(other, rule) })
	})
}

// covers reports whether one rule of a route policy passes all that another does.
func covers(wide, narrow any) bool {
	prefixOf := func(rule any) (string, bool) {
		object, _ := rule.(map[string]any)
		prefix, ok := object["prefix"].(string)
		return prefix, ok
	}
	text, ok := narrow.(string)
	if !ok {
		text, ok = prefixOf(narrow)
	}
	if prefix, isPrefix := prefixOf(wide); ok && isPrefix {
		return strings.HasPrefix(text, prefix)
	}
	return reflect.DeepEqual(wide, narrow)
}

// subscribe checks that the topic delivers to the queue, or with create makes it so.
func (d *Driver) subscribe(ctx context.Context, t *topic, q *queue, f filter, create bool) error {
	if limit := sizeLimit(q.attributes); limit < t.maxSize {
		return driver.Errorf(driver.ErrUnsupported,
			"queue %s takes %d bytes but its topic takes %d, so SNS would drop messages: raise the queue's MaximumMessageSize", q.name(), limit, t.maxSize)
	}
	subscription, err := d.findSubscription(ctx, t, q.arn())
	// A subscription outlives its queue, so one made again has no policy yet.
	if err == nil && create && (subscription == "" || q.attributes["Policy"] == "") {
		err = d.allowTopic(ctx, q, t)
	}
	switch {
	case err != nil:
		return err
	case subscription != "":
		return d.checkFilter(ctx, subscription, f, create)
	case !create:
		return driver.Errorf(driver.ErrNotFound, "queue %s is not subscribed to %s: subscribe it, or set Provision", q.name(), t.arn)
	}
	attributes := map[string]string{"RawMessageDelivery": "true"}
	if f.policy != "" {
		attributes["FilterPolicy"] = f.policy
	}
	if _, err := d.sns.Subscribe(ctx, &sns.SubscribeInput{
		TopicArn: &t.arn, Protocol: aws.String("sqs"), Endpoint: aws.String(q.arn()), Attributes: attributes,
	}); err != nil {
		return setupError("subscribing queue "+q.name()+" to "+t.arn, err)
	}
	return nil
}

// findSubscription returns the ARN of the topic's subscription for an endpoint,
// or for any if that is empty. It returns "" if there is none.
func (d *Driver) findSubscription(ctx context.Context, t *topic, endpoint string) (string, error) {
	pages := sns.NewListSubscriptionsByTopicPaginator(d.sns, &sns.ListSubscriptionsByTopicInput{TopicArn: &t.arn})
	for pages.HasMorePages() {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return "", setupError("listing the subscriptions of "+t.arn, err)
		}
		for _, s := range page.Subscriptions {
			// One that is pending or deleted has a word in place of its ARN.
			id := aws.ToString(s.SubscriptionArn)
			if strings.HasPrefix(id, "arn:") && (endpoint == "" || endpoint == aws.ToString(s.Endpoint)) {
				return id, nil
			}
		}
	}
	return "", nil
}

func (d *Driver) checkFilter(ctx context.Context, subscription string, f filter, update bool) error {
	out, err := d.sns.GetSubscriptionAttributes(ctx, &sns.GetSubscriptionAttributesInput{SubscriptionArn: &subscription})
	if err != nil {
		return setupError("reading subscription "+subscription, err)
	}
	policy := f.policy
	if policy == "" {
		policy = "{}"
	}
	switch differs, withholds := f.compare(out.Attributes["FilterPolicy"]); {
	case differs && update:
		if _, err := d.sns.SetSubscriptionAttributes(ctx, &sns.SetSubscriptionAttributesInput{
			SubscriptionArn: &subscription, AttributeName: aws.String("FilterPolicy"), AttributeValue: &policy,
		}); err != nil {
			return setupError("setting the filter policy of "+subscription, err)
		}
	case withholds:
		return driver.Errorf(driver.ErrUnsupported, "subscription %s has another filter policy: change it to %s, or set Provision", subscription, policy)
	}
	return nil
}
