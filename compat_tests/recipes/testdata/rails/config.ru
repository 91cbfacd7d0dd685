require "logger"
require "rails"
require "active_record/railtie"
require "action_cable/engine"

class Shop < Rails::Application
  config.root = __dir__
  config.eager_load = false
  config.secret_key_base = "test"
  config.logger = Logger.new($stdout)
  config.action_cable.disable_request_forgery_protection = true
end
$stdout.sync = true
Rails.application.initialize!
ActiveRecord::Base.connection.migration_context.migrate

class Order < ActiveRecord::Base; end

class OrdersChannel < ActionCable::Channel::Base
  def subscribed = stream_from("orders")
  def place = Order.create!
  def count = ActionCable.server.broadcast("orders", { count: Order.where(id: 1..).count })
end

run Rails.application
