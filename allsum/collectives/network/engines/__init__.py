"""The libraries that move bytes on the host for allsum."""
