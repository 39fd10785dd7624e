"""NXP's Neutron backend."""

TARGETS = ()
