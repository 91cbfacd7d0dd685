package session

// ask runs statements of the proxy's own as one transaction, outside any of the client's.
func (s *relay) ask(statements []string, answered func(rows [][]string, err error)) outcome {
	s.backend.Ask(statements, answered)
	s.statements.Unnamed.SetOnBackend(false)
	return s.drain()
}

// runFor runs statements that the message m needs, in the client's transaction
// if there is one. If they fail, so does m. The backend must be drained.
func (s *relay) runFor(m *message, statements []string, succeeded func()) outcome {
	if !s.outsideTransaction() {
		s.backend.Inline(statements, m.note(), nil, succeeded)
		s.tx.begun = true
		return s.drain()
	}
	return s.ask(statements, func(_ [][]string, err error) {
		if err != nil {
			s.in.refusal = err
		} else {
			succeeded()
		}
	})
}
