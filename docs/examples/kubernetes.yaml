# Two pods of two GPUs each, as one job. It needs Kubernetes 1.31 and no operator.
# Give it your image, and a ReadWriteMany volume that holds run.yaml.
apiVersion: v1
kind: Service
metadata:
  name: tessera
spec:
  clusterIP: None # gives pod 0 the name tessera-0.tessera
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: tessera
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tessera
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 12 # a crash fails every pod, and each counts
  podFailurePolicy:
    rules:
      - action: Ignore # evicted or pre-empted
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore # saved and stopped, to be carried on
        onExitCodes: {operator: In, values: [75]}
      - action: FailJob # bad flags or input
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: tessera
      restartPolicy: Never
      terminationGracePeriodSeconds: 300 # longer than two saves
      containers:
        - name: tessera
          image: registry.example.com/tessera:latest
          workingDir: /work
          command: [tessera, train, --config, run.yaml] # a shell would keep SIGTERM to itself
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: "2"}
            - {name: PET_MASTER_ADDR, value: tessera-0.tessera}
            - {name: PET_MASTER_PORT, value: "29500"}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits: {nvidia.com/gpu: 2, cpu: 16, memory: 128Gi}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: tessera-work}
        - name: shm # NCCL needs more than a container's 64 MiB
          emptyDir: {medium: Memory}
