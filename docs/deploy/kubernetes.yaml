# Replicas of one model behind a service. They need an image from the Containerfile, a volume claim named
# "models" that holds model.gguf, and a key:
#
#   kubectl create secret generic preheat --from-literal=api-key=KEY
#   kubectl apply -f kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: preheat
spec:
  replicas: 2
  selector:
    matchLabels: {app: preheat}
  # A node seldom has the memory or the card for one more replica during an update.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 3600
  template:
    metadata:
      labels: {app: preheat}
    spec:
      # Requests under way get 25 seconds.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000}
      initContainers:
        - name: warmup
          image: preheat:0.1.0
          args: [warmup, -m, /models/model.gguf]
          # The page cache counts against the container that has read it, so both have the same limit.
          resources:
            limits: {cpu: "16", memory: 64Gi}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache}
      containers:
        - name: serve
          image: preheat:0.1.0
          args: [serve, -m, /models/model.gguf, --host, 0.0.0.0, --port, "8080"]
          env:
            - name: LLAMA_API_KEY
              valueFrom:
                secretKeyRef: {name: preheat, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          # For a card, add "nvidia.com/gpu: 1".
          resources:
            limits: {cpu: "16", memory: 64Gi}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache}
          # /health gives 503 until the model is warm. This allows half an hour for that.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: http}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: preheat
spec:
  selector: {app: preheat}
  # Each replica has a prompt cache of its own, so a client should keep to one.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8080, targetPort: http}
