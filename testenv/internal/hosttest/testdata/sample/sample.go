package sample

func double(n int) int { return 2 * n }
