package kafka

import (
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// evenTopics is the cooperative-sticky protocol, balancing each topic by itself.
// The usual balancer counts all partitions alike, and could give one member the
// busy topic and another the idle private ones.
type evenTopics struct{ kgo.GroupBalancer }

func newBalancer() evenTopics { return evenTopics{kgo.CooperativeStickyBalancer()} }

func (e evenTopics) MemberBalancer(members []kmsg.JoinGroupResponseMember) (kgo.GroupMemberBalancer, map[string]struct{}, error) {
	b, err := kgo.NewConsumerBalancer(e, members)
	if err != nil {
		return nil, nil, err
	}
	return b, b.MemberTopics(), nil
}

func (e evenTopics) Balance(b *kgo.ConsumerBalancer, topics map[string]int32) kgo.IntoSyncAssignment {
	sticky := e.GroupBalancer.(kgo.ConsumerBalancerBalance)
	whole := b.NewPlan()
	for topic, partitions := range topics {
		plan := sticky.Balance(b, map[string]int32{topic: partitions}).(*kgo.BalancePlan).AsMemberIDMap()
		b.EachMember(func(member *kmsg.JoinGroupResponseMember, _ *kmsg.ConsumerMemberMetadata) {
			if assigned := plan[member.MemberID][topic]; len(assigned) > 0 {
				whole.AddPartitions(member, topic, assigned)
			}
		})
	}
	return whole
}
