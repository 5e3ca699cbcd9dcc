# A training Job of the tenant `research` that goes on after a crash. Set the image to where you
# pushed the one of deploy/kubernetes/Dockerfile.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 20
  # A pool has one writer, so a replacement waits until the old pod has ended.
  podReplacementPolicy: Failed
  template:
    spec:
      # The container restarts in its pod, and so beside its pool, on the same GPU.
      restartPolicy: OnFailure
      # The time for writing the snapshot.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: train
          image: gpumemd-example:0.1.0
          # The launcher restarts the script inside the container. When the pod is evicted, it brings
          # the snapshot up to date, for a replacement on a node without the pool.
          command: [python, -m, gpumemd.run, --hang-timeout=600, /opt/example/train.py, train]
          args: [--steps=200000, --snapshot=/snapshots/train.safetensors]
          env:
            - {name: GPUMEMD_DIR, value: /run/gpumemd}
            # PyTorch asks for a user name, and the image has none for this id.
            - {name: USER, value: trainer}
          # The memory must also hold a spare process, and two host copies of the job's state.
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: gpumemd, mountPath: /run/gpumemd, readOnly: true}
            - {name: snapshots, mountPath: /snapshots}
      volumes:
        - name: gpumemd
          persistentVolumeClaim: {claimName: gpumemd-research, readOnly: true}
        - name: snapshots
          persistentVolumeClaim: {claimName: train-snapshots}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: train-snapshots
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
