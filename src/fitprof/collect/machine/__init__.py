"""The use of the host and the GPU. A helper process reads it, so no driver can hold up a step."""
