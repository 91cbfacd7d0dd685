# The .deb and the .rpm. Paths start at this directory, and main.go fills in the variables.
name: pgherald
arch: ${ARCH}
version: ${VERSION}
version_schema: none
section: database
priority: optional
maintainer: The pgherald project
description: |-
  Postgres pooler through which LISTEN/NOTIFY keeps working
  A transaction pooler that serves tens of thousands of listeners from one
  Postgres connection per database, with a job queue and an outbox relay.
suggests: [postgresql]
umask: 0o022
contents:
  - {src: "${BINARY}", dst: /usr/bin/pgherald, expand: true, file_info: {mode: 0o755}}
  - {src: ../pgherald.service, dst: /usr/lib/systemd/system/pgherald.service, file_info: {mode: 0o644}}
  - {dst: /etc/pgherald, type: dir, file_info: {mode: 0o755}}
  # The file holds the service role's password. On Debian, postinst gives it its group.
  - {src: ../pgherald.toml, dst: /etc/pgherald/pgherald.toml, type: config|noreplace, packager: deb, file_info: {mode: 0o640}}
  - {src: ../pgherald.toml, dst: /etc/pgherald/pgherald.toml, type: config|noreplace, packager: rpm, file_info: {mode: 0o640, group: pgherald}}
  - {dst: /usr/share/doc/pgherald, type: dir, file_info: {mode: 0o755}}
  - {src: ../../README.md, dst: /usr/share/doc/pgherald/README.md, file_info: {mode: 0o644}}
  - {src: ../../CHANGELOG.md, dst: /usr/share/doc/pgherald/CHANGELOG.md, file_info: {mode: 0o644}}
  - {src: ../../docs, dst: /usr/share/doc/pgherald/docs, type: tree}
# The binary is static. The dependencies are for useradd, for the unit's /bin/kill, and for verifying servers' certificates.
overrides:
  deb:
    depends: [passwd, procps, ca-certificates, init-system-helpers]
    scripts: {postinstall: debian/postinst, preremove: debian/prerm, postremove: debian/postrm}
  rpm:
    depends: [shadow-utils, util-linux, ca-certificates, /bin/sh]
    scripts: {preinstall: rpm/pre, postinstall: rpm/post, preremove: rpm/preun, postremove: rpm/postun}
rpm:
  # Otherwise the package would name the machine that built it.
  buildhost: localhost
