# The tracker, at whichever institution can accept connections. See docs/deploy.md.
name: unpooled-tracker

services:
  tracker:
    image: ${IMAGE:-unpooled}
    command: tracker
    restart: unless-stopped
    stop_grace_period: 15s
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    logging: {driver: json-file, options: {max-size: 50m}}
    ports: ["${PORT:-9091}:9091"]
    environment:
      FEDERATED_SERVER_ADDRESS: 0.0.0.0:9091
      FEDERATED_WORLD_SIZE: ${FEDERATED_WORLD_SIZE:?the number of parties}
      FEDERATED_SERVER_KEY_PATH: /keys/key.pem
      FEDERATED_SERVER_CERT_PATH: /keys/certificate.pem
      FEDERATED_CLIENT_CERT_PATH: /keys/authority.pem
      FEDERATED_CRL_PATH: /keys/revoked.pem
    volumes:
      # The folder, since a file that is mounted alone does not follow its replacement.
      - ${KEYS:?the folder with key.pem}:/keys:ro
