# Every pod loads its shards and then runs the command on them. Index 0 also coordinates.
apiVersion: batch/v1
kind: Job
metadata:
  name: weightlift
spec:
  completionMode: Indexed
  # These two and HOSTS must be equal.
  completions: 2
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # A pod that is preempted or drained is replaced without counting as a failure.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # Bad input, or a load that cannot fit, would only be refused again.
      - action: FailJob
        onExitCodes: {containerName: weightlift, operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: weightlift, app.kubernetes.io/component: job}
    spec:
      subdomain: weightlift-job
      restartPolicy: Never
      # The command gets the SIGTERM, and this long to save its state.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: weightlift
          image: weightlift
          command:
            - weightlift
            - load
            - $(CHECKPOINT)
            - --coordinator=$(JOB_NAME)-0.weightlift-job.$(NAMESPACE).svc:7717
            - --job-id=$(JOB_UID)
            - --hosts=$(HOSTS)
            - --devices=$(DEVICES)
            - --layout=$(LAYOUT)
            - --strategy=$(STRATEGY)
            - --wait=$(WAIT)
            - --peer-listen=$(POD_IP):7718
            - --metrics=0.0.0.0:9717
            - --tls-cert=/etc/weightlift/tls.crt
            - --tls-key=/etc/weightlift/tls.key
            - --tls-ca=/etc/weightlift/ca.crt
            - --token-file=/etc/weightlift/token
            - --log-format=json
          # More flags of the load, then the training command.
          args: [--, python3, /opt/weightlift/examples/check_shards.py, $(CHECKPOINT)]
          env:
            - {name: CHECKPOINT, value: /models/model}
            - {name: HOSTS, value: "2"}
            - {name: DEVICES, value: cpu}
            - {name: LAYOUT, value: fsdp}
            - {name: STRATEGY, value: auto}
            # Seconds for a pod to be scheduled and to pull its image.
            - {name: WAIT, value: "1800"}
            # The user has no entry in the image's /etc/passwd, where frameworks would look.
            - {name: USER, value: weightlift}
            - {name: HOME, value: /tmp}
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            # The pods of a deleted Job can live to see the next one of its name.
            - name: JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: coordinator, containerPort: 7717}
            - {name: peers, containerPort: 7718}
            - {name: metrics, containerPort: 9717}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          resources:
            limits: {cpu: "4", memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: credentials, mountPath: /etc/weightlift, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: credentials
          projected:
            sources:
              - secret: {name: weightlift-tls}
              - secret: {name: weightlift-token}
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        # Holds the socket where the command attaches.
        - name: tmp
          emptyDir: {}
        # The runtime's own has 64 MiB, too little for NCCL or a data loader.
        - name: shm
          emptyDir: {medium: Memory}
