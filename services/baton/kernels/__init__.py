"""The operations that models are made of: one interface, and a backend per kind of device."""
