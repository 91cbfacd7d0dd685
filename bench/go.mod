module github.com/pgherald/pgherald/bench

go 1.26.0

require github.com/pgherald/pgherald v0.0.0

replace github.com/pgherald/pgherald => ../
