"""Plans of fixed shapes that calls are padded to. They hold no large weights of their own."""
