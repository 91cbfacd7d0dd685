package upstream

import "context"

const clusterSQL = `SELECT pg_catalog.concat_ws(' ', system_identifier, CASE WHEN NOT pg_catalog.pg_is_in_recovery()
	THEN pg_catalog.to_char(pg_catalog.pg_postmaster_start_time() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') END) FROM pg_catalog.pg_control_system()`

// Cluster is a fanout.Cluster. Each call asks Postgres.
func (s *Server) Cluster(ctx context.Context) (string, error) {
	conn, err := s.ConnectService(ctx, "")
	if err != nil {
		return "", err
	}
	defer closeService(conn)
	result := conn.ExecParams(ctx, clusterSQL, nil, nil, nil, nil).Read()
	if result.Err != nil {
		return "", result.Err
	}
	return string(result.Rows[0][0]), nil
}
