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
      FEDERATED_SERVER_KEY_PATH: /run/secrets/key
      FEDERATED_SERVER_CERT_PATH: /run/secrets/certificate
      FEDERATED_CLIENT_CERT_PATH: /run/secrets/authority
      FEDERATED_CRL_PATH: /run/secrets/revoked
    secrets: [key, certificate, authority, revoked]

secrets:
  key: {file: "${KEYS:?the folder with key.pem}/key.pem"}
  certificate: {file: "${KEYS}/certificate.pem"}
  authority: {file: "${KEYS}/authority.pem"}
  revoked: {file: "${KEYS}/revoked.pem"}
