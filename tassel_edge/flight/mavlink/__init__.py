"""The MAVLink connection: transports, message parsing and telemetry interpolation."""
