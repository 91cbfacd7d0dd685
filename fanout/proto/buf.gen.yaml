version: v2
plugins:
  - local: [go, tool, -modfile=tools.mod, protoc-gen-go]
    out: ../..
    opt: module=github.com/pgherald/pgherald
  - local: [go, tool, -modfile=tools.mod, protoc-gen-go-grpc]
    out: ../..
    opt: module=github.com/pgherald/pgherald
