# One party, beside its data. It dials out and opens no port. See docs/deploy.md.
name: unpooled-party

services:
  worker:
    image: ${IMAGE:-unpooled}
    command: worker
    restart: unless-stopped
    stop_grace_period: 15s
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    logging: {driver: json-file, options: {max-size: 50m}}
    network_mode: bridge # it talks to no other container
    environment:
      FEDERATED_SERVER_ADDRESS: ${FEDERATED_SERVER_ADDRESS:?the tracker as host:port}
      FEDERATED_DATA: ${FEDERATED_DATA:?NAME=/data/FILE}
      FEDERATED_CLIENT_KEY_PATH: /keys/key.pem
      FEDERATED_CLIENT_CERT_PATH: /keys/certificate.pem
      FEDERATED_SERVER_CERT_PATH: /keys/authority.pem
      FEDERATED_CRL_PATH: /keys/revoked.pem
      # Passed on if they are set.
      FEDERATED_POLICY:
      FEDERATED_SPLIT:
      FEDERATED_MEMORY_LIMIT:
      FEDERATED_THREADS:
      FEDERATED_PROXY:
      HTTPS_PROXY:
    tmpfs: ["/tmp:mode=1777"]
    volumes:
      # The folder, since a file that is mounted alone does not follow its replacement.
      - ${KEYS:?the folder with key.pem}:/keys:ro
      - ${DATA:?the folder with the data}:/data:ro
      - state:/var/lib/unpooled

volumes:
  state:
