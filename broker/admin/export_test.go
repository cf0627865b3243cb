package admin

var CauseOf = causeOf
