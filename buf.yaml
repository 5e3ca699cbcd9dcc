version: v2
modules:
  - path: proto
  # What a daemon leaves to its successor. Only the bytes must stay.
  - path: daemon
    excludes:
      - daemon/devices
    lint:
      use:
        - PACKAGE_DEFINED
    breaking:
      use:
        - WIRE
lint:
  use:
    - STANDARD
  # Methods return bare resources, as Google's API conventions have it.
  except:
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_RESPONSE_STANDARD_NAME
  ignore:
    - proto/google
    - proto/grpc
breaking:
  use:
    - FILE
