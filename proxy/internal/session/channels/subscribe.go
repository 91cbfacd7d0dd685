package channels

import "slices"

// Unsubscribed returns those of names that the feed lacks, sorted and each once. It may reuse their memory.
func (s *Set) Unsubscribed(names []string) []string {
	names = slices.DeleteFunc(names, func(name string) bool { return s.channels[name].subscribed })
	slices.Sort(names)
	return slices.Compact(names)
}

// Pending returns the channels that the transaction's commit would need of the feed.
func (s *Set) Pending() (names []string) {
	for _, a := range s.actions {
		if a.verb == Listen {
			names = append(names, a.name)
		}
	}
	return s.Unsubscribed(names)
}

// Missing returns the channels that only the backend has heard so far.
func (s *Set) Missing() (names []string) {
	for name, c := range s.channels {
		if !c.subscribed {
			names = append(names, name)
		}
	}
	return names
}

// Subscribed records that the feed has these channels.
func (s *Set) Subscribed(names []string) {
	for _, name := range names {
		c := s.channels[name]
		c.subscribed = true
		s.put(name, c)
	}
}

// Prune forgets the channels that the client does not listen on, and returns those of them that the feed has.
func (s *Set) Prune() (unsubscribe []string) {
	return s.remove(func(c channel) bool { return !c.listening })
}

func (s *Set) remove(chosen func(channel) bool) (unsubscribe []string) {
	if !s.changed {
		return nil
	}
	for name, c := range s.channels {
		if chosen(c) {
			if c.subscribed {
				unsubscribe = append(unsubscribe, name)
			}
			delete(s.channels, name)
		}
	}
	return unsubscribe
}

// Added reports whether the client has a channel that it has not had all along.
func (s *Set) Added() bool {
	for _, c := range s.channels {
		if !c.established {
			return true
		}
	}
	return false
}

// Establish ends a transaction, once the feed has exactly the client's channels.
func (s *Set) Establish() {
	if s.changed {
		for name := range s.channels {
			s.establish(name)
		}
	}
	*s = Set{channels: s.channels, nextOrder: s.nextOrder}
	if len(s.channels) == 0 {
		s.channels = nil
	}
}

// EstablishOnly is Establish, without a look at all channels, if these are the only new ones.
func (s *Set) EstablishOnly(names []string) {
	for _, name := range names {
		s.establish(name)
	}
	s.changed = false
}

func (s *Set) establish(name string) {
	if c, exists := s.channels[name]; exists {
		c.established = true
		s.channels[name] = c
	}
}
