# Trains on prepared shards, on a Ray cluster that KubeRay makes for this job and then removes.
# Set the image (see Dockerfile), the run's URL and the sizes, and then:
#   kubectl create secret generic lacuna-storage --from-env-file=aws.env
#   kubectl apply -f rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lacuna
spec:
  entrypoint: >-
    lacuna train s3://my-bucket/runs/mine
    cluster.address=auto cluster.device=gpu cluster.start_timeout=1800
    cluster.workers=16 cluster.min_workers=8
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "900"
  backoffLimit: 2 # a new cluster goes on from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head holds the driver, and no worker
        disable-usage-stats: "true"
      template:
        spec:
          terminationGracePeriodSeconds: 300
          containers:
            - name: head
              image: REGISTRY/lacuna
              env:
                # Ray ends this long after a pod's SIGTERM: keep it just under the grace period.
                - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                  value: "290"
              envFrom:
                - secretRef:
                    name: lacuna-storage
              resources:
                limits:
                  cpu: "4"
                  memory: 16Gi
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 300
            containers:
              - name: worker
                image: REGISTRY/lacuna
                env:
                  - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                    value: "290"
                envFrom:
                  - secretRef:
                      name: lacuna-storage
                resources:
                  limits:
                    cpu: "64"
                    memory: 512Gi
                    nvidia.com/gpu: "8"
