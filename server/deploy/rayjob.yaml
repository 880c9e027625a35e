# examples/ray_train.py on two workers, saving to the server of kubernetes.yaml. It needs the
# KubeRay operator, the image of ray.Dockerfile, and a token that writes under `team`:
#   kubectl create namespace team
#   kubectl -n team create secret generic wdcp-client --from-file token=team.token \
#     --from-file ca.crt=tls.crt
#   kubectl apply -f server/deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-train
  namespace: team
spec:
  # The run is named NAMESPACE/JOB, which is how alerts.yaml learns that it has finished.
  entrypoint: python /home/ray/ray_train.py wdcps://wdcp.wdcp.svc:7411/team/ray-train
  # Ray retries lost workers, and this retries a lost cluster. Either resumes the run.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      # Keeps training off the head, which has no token.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: wdcp-ray:0.2.0
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {cpu: "1", memory: 4Gi}
    workerGroupSpecs:
      - groupName: trainers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: wdcp-ray:0.2.0
                env:
                  - {name: WDCP_TOKEN_FILE, value: /etc/wdcp/client/token}
                  - {name: WDCP_CA_FILE, value: /etc/wdcp/client/ca.crt}
                resources:
                  requests: {cpu: "1", memory: 4Gi}
                  limits: {cpu: "1", memory: 4Gi}
                volumeMounts:
                  - {name: client, mountPath: /etc/wdcp/client, readOnly: true}
            volumes:
              - name: client
                secret: {secretName: wdcp-client}
