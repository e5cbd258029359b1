// Package passing belongs to a module outside the checkout.
package passing

func double(n int) int { return 2 * n }
