# `docker compose up`: two peers send each other a file while their addresses change.
# See docs/guides/demo.md.

x-container: &container
  build:
    context: .
    args:
      BASE_IMAGE: ${BASE_IMAGE:-python:3.13-slim}
  entrypoint: [python, examples/compose/main.py]
  user: root  # Docker grants capabilities to no other user
  cap_drop: [ALL]
  read_only: true
  tmpfs: [/tmp]
  volumes: ["ids:/ids"]
  networks: [field]

services:
  nameserver:
    <<: *container
    command: [nameserver]

  laptop:
    <<: *container
    command: [laptop]
    cap_add: [NET_ADMIN]

  robot:
    <<: *container
    command: [robot]
    cap_add: [NET_ADMIN]

networks:
  field:
    internal: true

volumes:
  ids:
