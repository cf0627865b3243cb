package awstest

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"
)

// These restate AWS's API reference, and on purpose share nothing with the driver.
var (
	queueName     = regexp.MustCompile(`^([\w-]{1,80}|[\w-]{1,75}\.fifo)$`)
	topicName     = regexp.MustCompile(`^([\w-]{1,256}|[\w-]{1,251}\.fifo)$`)
	entryID       = regexp.MustCompile(`^[\w-]{1,80}$`)
	token         = regexp.MustCompile(`^[[:graph:]]{1,128}$`)
	attributeName = regexp.MustCompile(`^[\w-]+(\.[\w-]+)*$`)
	reservedName  = regexp.MustCompile(`(?i)^(aws|amazon)\.`)
)

const twelveHours = 43200

func text(s string) bool {
	return s != "" && utf8.ValidString(s) && !strings.ContainsFunc(s, func(r rune) bool {
		return r != 0x9 && r != 0xA && r != 0xD && (r < 0x20 || r > 0xD7FF) && (r < 0xE000 || r > 0xFFFD) && r < 0x10000
	})
}

func within(what string, n, least, most int) error {
	if n < least || n > most {
		return fmt.Errorf("%s is %d, outside %d to %d", what, n, least, most)
	}
	return nil
}

func require(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func (c *Call) fifo() bool { return strings.HasSuffix(c.Target, ".fifo") }

func (c *Call) check() error {
	var errs []error
	if strings.HasSuffix(c.Action, "Batch") {
		errs = append(errs, within("the number of entries", len(c.Entries), 1, 10))
		seen := map[string]bool{}
		for _, e := range c.Entries {
			errs = append(errs, require(entryID.MatchString(e.ID) && !seen[e.ID], "entry ID %q is malformed or repeated", e.ID))
			seen[e.ID] = true
		}
	}
	switch c.Action {
	case "SendMessage", "SendMessageBatch":
		errs = append(errs, c.checkMessages(1<<20))
	case "Publish", "PublishBatch":
		errs = append(errs, c.checkMessages(256<<10))
	case "ReceiveMessage":
		errs = append(errs, within("MaxNumberOfMessages", c.MaxNumberOfMessages, 0, 10), within("WaitTimeSeconds", c.WaitTimeSeconds, 0, 20),
			within("VisibilityTimeout", c.VisibilityTimeout, 0, twelveHours),
			require(c.AttemptID == "" || (c.fifo() && token.MatchString(c.AttemptID)), "ReceiveRequestAttemptId is malformed, or not for a FIFO queue"))
	case "ChangeMessageVisibilityBatch":
		for _, e := range c.Entries {
			if e.VisibilityTimeout == nil {
				return errors.New("VisibilityTimeout is missing")
			}
			errs = append(errs, within("VisibilityTimeout", *e.VisibilityTimeout, 0, twelveHours))
		}
	case "GetQueueUrl":
		errs = append(errs, require(queueName.MatchString(c.Target), "queue name %q is malformed", c.Target))
	case "CreateQueue":
		errs = append(errs, require(queueName.MatchString(c.Target), "queue name %q is malformed", c.Target),
			require(c.fifo() == (c.Attributes["FifoQueue"] == "true"), "FifoQueue and the name disagree"), c.checkQueueAttributes())
	case "SetQueueAttributes":
		errs = append(errs, c.checkQueueAttributes())
	case "CreateTopic":
		errs = append(errs, require(topicName.MatchString(c.Target), "topic name %q is malformed", c.Target),
			require(c.fifo() == (c.Attributes["FifoTopic"] == "true"), "FifoTopic and the name disagree"))
	case "Subscribe":
		errs = append(errs, require(c.fifo() || !strings.HasSuffix(c.form.Get("Endpoint"), ".fifo"), "a standard topic cannot feed a FIFO queue"),
			checkFilterPolicy(c.Attributes["FilterPolicy"]))
	case "SetSubscriptionAttributes":
		if c.form.Get("AttributeName") == "FilterPolicy" {
			errs = append(errs, checkFilterPolicy(c.form.Get("AttributeValue")))
		}
	}
	return errors.Join(errs...)
}

func (c *Call) checkMessages(limit int) error {
	var errs []error
	size := 0
	for _, e := range c.Entries {
		size += len(e.Body)
		// SNS takes an eleventh attribute, and drops the message on raw delivery.
		errs = append(errs, require(text(e.Body), "the body is empty or not text"), within("the number of attributes", len(e.Attributes), 0, 10),
			within("DelaySeconds", e.DelaySeconds, 0, 900))
		for name, a := range e.Attributes {
			size += len(name) + len(a.DataType) + len(a.StringValue) + len(a.BinaryValue)
			errs = append(errs, require(len(name) <= 256 && attributeName.MatchString(name) && !reservedName.MatchString(name), "attribute name %q is not allowed", name),
				require(len(a.BinaryValue) > 0 || text(a.StringValue), "attribute %q is empty or not text", name))
		}
		if c.fifo() {
			errs = append(errs, require(token.MatchString(e.Group), "MessageGroupId %q is malformed", e.Group),
				require(token.MatchString(e.DedupID), "MessageDeduplicationId %q is malformed", e.DedupID),
				require(e.DelaySeconds == 0, "a FIFO message cannot have DelaySeconds"))
		} else {
			errs = append(errs, require(e.DedupID == "", "a standard message cannot have a MessageDeduplicationId"))
		}
	}
	return errors.Join(append(errs, within("the size", size, 1, limit))...)
}

func (c *Call) checkQueueAttributes() error {
	var errs []error
	for name, limits := range map[string][2]int{"MessageRetentionPeriod": {60, 1209600}, "VisibilityTimeout": {0, twelveHours}} {
		if value, ok := c.Attributes[name]; ok {
			n, err := strconv.Atoi(value)
			errs = append(errs, err, within(name, n, limits[0], limits[1]))
		}
	}
	if value, ok := c.Attributes["RedrivePolicy"]; ok {
		var policy struct {
			DeadLetterTargetArn string
			MaxReceiveCount     int
		}
		errs = append(errs, json.Unmarshal([]byte(value), &policy), within("maxReceiveCount", policy.MaxReceiveCount, 1, 1000),
			require(c.fifo() == strings.HasSuffix(policy.DeadLetterTargetArn, ".fifo"), "the dead-letter queue is of another kind"))
	}
	return errors.Join(errs...)
}

func checkFilterPolicy(policy string) error {
	if policy == "" {
		return nil
	}
	var keys map[string][]json.RawMessage
	if err := json.Unmarshal([]byte(policy), &keys); err != nil {
		return err
	}
	combinations := 1
	for _, rules := range keys {
		combinations *= len(rules)
	}
	return errors.Join(within("the number of filter keys", len(keys), 0, 5), within("the number of filter combinations", combinations, 1, 150))
}
